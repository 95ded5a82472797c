"""Reading what labelling tools and GIS programs export, as shapes. It knows no recipe. Start at `reading.py`."""
