"""Dense, TT, hashed and quotient-remainder tables at equal bytes, in the DLRM of `flowtt train --dataset amazon`."""
