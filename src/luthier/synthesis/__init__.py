"""`luthier synthesize`: questions and answers from documents."""
