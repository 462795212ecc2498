"""Other people's attention kernels, behind one calling convention, and the choice among them."""
