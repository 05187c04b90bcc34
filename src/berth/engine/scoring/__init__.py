"""Which of the nodes that fit is best?"""
