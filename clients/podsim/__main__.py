from podsim._cli import main

main()
