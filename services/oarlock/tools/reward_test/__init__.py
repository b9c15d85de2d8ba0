"""`oarlock reward test`: scores stored completions, with no running job."""
