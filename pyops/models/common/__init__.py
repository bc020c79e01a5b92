"""What the tasks share: base classes, protocols, backbones, crops and drawing."""
