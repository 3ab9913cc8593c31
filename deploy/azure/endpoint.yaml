name: tiffin
auth_mode: key
