"""The mathematics of Tensor-Train tables; nothing here knows TorchRec."""
