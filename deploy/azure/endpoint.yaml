# Pass a name with --name. It must be unique in its region, among all of Azure's customers.
auth_mode: key
