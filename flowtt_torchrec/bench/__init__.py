"""Times the public module beside dense FBGEMM."""
