from fewbox.detectors.fcos import Fcos as FasterRcnn
