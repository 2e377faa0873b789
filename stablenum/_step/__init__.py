"""Any call as one traced function of flat arrays."""
