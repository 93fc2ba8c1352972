from fewbox.detectors.fcos import Fcos as YoloV2
