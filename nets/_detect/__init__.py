"""Faster R-CNN (Ren et al., arXiv 1506.01497) and Pascal VOC data, behind `shoehorn detect`."""
