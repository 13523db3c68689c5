"""Each page turns an address into slots and charts."""
