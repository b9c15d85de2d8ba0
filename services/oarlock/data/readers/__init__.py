"""The parts behind `oarlock.data.rows`: one for each file form, and those that choose and join files."""
