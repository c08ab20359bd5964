"""NumPy's functions and methods as torch calls. It is imported only once a program calls one."""
