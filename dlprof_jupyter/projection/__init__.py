"""How fast the code could be here: replay, roofline, fusion and step-time prediction."""
