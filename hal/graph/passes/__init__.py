"""Graph passes, one in each module. `base` defines their interface."""
