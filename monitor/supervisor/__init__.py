"""`steadyrun run`: guards a trainer from outside, through its output, its checkpoint folder and its process."""
