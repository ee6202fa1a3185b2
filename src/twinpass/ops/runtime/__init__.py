"""What every op rests on and none of them is: the choice of back end, launching, replaying and packing."""
