from sb3_coherent_lktd.compare.command import main

main()
