namespace cpp thrift_echo

service Echo {
  binary echo(1: binary data)
}
