"""Several machines. These modules import Ray only when it is used, as it is optional."""
