"""What the operator sees and decides: kept prompts, the audit trail, webhooks."""
