"""The published recipes. A preset is a layer of settings, under the config file and the flags."""

from fewbox.recipes.presets import semi_supervised, yolo

PRESETS = semi_supervised.PRESETS | yolo.PRESETS
