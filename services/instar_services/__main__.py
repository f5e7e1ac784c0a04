from instar_services.cli import main

main()
