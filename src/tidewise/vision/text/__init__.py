"""Finding text with YOLOv3."""
