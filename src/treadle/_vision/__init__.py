"""Images for the recipes: finding, decoding, caching and warping them, and the networks that read them."""
