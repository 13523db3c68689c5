"""`steadyrun demo`: a real small RL run that breaks and is rescued, beside a twin that nothing watches."""
