"""What the image recipes share: listing, opening, checking and splitting image files."""
