"""What runs where, and how is a trial undone?"""
