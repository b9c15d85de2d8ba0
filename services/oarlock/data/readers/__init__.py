"""The readers behind `oarlock.data.rows`: one for each file format, and the code that selects and joins files."""
