"""`oarlock doctor`: checks a machine's setup, and suggests a fix for each problem."""
