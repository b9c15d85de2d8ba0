"""`oarlock reward test`: scores stored answers, with no job."""
