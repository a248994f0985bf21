"""TT tables against dense ones and against other compressions of equal bytes, on retrieval and on a click stream."""
