"""What users call and get: the plain records, with their printing and their conveniences."""
