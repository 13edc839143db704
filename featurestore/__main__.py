from featurestore.cli import main

main(prog_name="fstore")
