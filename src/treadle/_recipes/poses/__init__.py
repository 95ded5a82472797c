"""Finding and reading the labels of SLEAP and DeepLabCut projects. DeepLabCut's need this layer's tables."""
