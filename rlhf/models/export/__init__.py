"""Write a trained model so that other tools load it."""
