"""What a class gives back: feedback, exported grades and the instructor's report."""
