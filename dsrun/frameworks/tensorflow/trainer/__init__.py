"""send_to_data_service, and the dataset that it returns."""
