"""bertsmith"""
