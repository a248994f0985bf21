"""The trainer behind `flowtt train`: TorchRec's DLRM on click logs."""
