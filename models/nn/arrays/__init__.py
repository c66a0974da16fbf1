"""Arrays in GPU memory with the interfaces of NumPy and SciPy, computed by torch.

The models' array code is written once, against NumPy. On the CPU it receives NumPy's and SciPy's own arrays, and on a
GPU it receives these, through NumPy's dispatch protocols (NEP 13, 18 and 35).
"""
