"""The interface of a source of batches, and the source that reads them from a dataset."""
