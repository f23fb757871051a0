"""HTTP and WebDAV, and the libcurl client that S3 and FTP share with them."""
