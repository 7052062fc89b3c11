"""The CuPy backend. Importing its modules loads neither CuPy nor CUDA: opening a `CudaDevice` does."""
