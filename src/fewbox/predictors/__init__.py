"""From images to detections: a model, and what wraps one or stands in for one."""
