"""LeRobot's datasets into tables and back, without the lerobot package."""
