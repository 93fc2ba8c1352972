"""torchvision's detectors, with the stem, the first stage and batch norm frozen as in the presets."""

WIDTH, HEIGHT = 384, 288


def stock_detector(name, tuned, device="cpu"):
    import torch
    from torchvision.models import detection, resnet50
    from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
    from torchvision.ops import FrozenBatchNorm2d
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    body = resnet50(norm_layer=FrozenBatchNorm2d, zero_init_residual=True)
    sizes = {"min_size": HEIGHT, "max_size": WIDTH}
    if name == "fcos":
        pyramid = _resnet_fpn_extractor(body, 3, [2, 3, 4], LastLevelP6P7(256, 256))
        model = detection.FCOS(pyramid, num_classes=3, **sizes)
    else:
        model = detection.FasterRCNN(_resnet_fpn_extractor(body, 3), num_classes=4, **sizes)
    return model.to(device, memory_format=torch.channels_last if tuned else torch.contiguous_format)
