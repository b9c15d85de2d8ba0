"""The orchestrator: data, the step loop, the ledger and the registry of services. It never imports torch."""
