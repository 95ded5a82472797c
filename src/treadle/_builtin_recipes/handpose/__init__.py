"""The joints of a hand in three dimensions, from one depth image."""
