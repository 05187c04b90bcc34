"""Where does a gang fit, and why not?"""
