"""What a run stores and how it is read: records, the journal, rollout folders and statistics."""
