"""`fnrl.profile`: where an algorithm's time goes."""
